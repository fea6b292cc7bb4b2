"""What a worker hosts: plain classes that import no Ray. The rewarders are in `actors.rewards`."""
