"""The records that the driver and the roles hand each other. They need only numpy."""
