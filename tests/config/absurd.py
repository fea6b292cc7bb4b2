"""Configs and overrides beyond each limit, with a part of the message that refuses them."""


def multiplying(level, first="x"):
    lines = (f"a{n + 1}: &a{n + 1} {level.replace('N', str(n))}" for n in range(12))
    return "\n".join([f"a0: &a0 {first}", *lines])


CONFIGS = {
    "flow": ("a: " + "[" * 100_000, "nest"),
    "block": ("- " * 100_000, "limit of 32 levels"),
    "file": ("a: " + "b" * 2**20, "limit of 1 MiB"),
    "aliases": (multiplying("[" + "*aN, " * 9 + "]"), "limit of 10000"),
    "merges": (multiplying("{<<: [" + "*aN, " * 9 + "]}", "{a: b}"), "limit of 10000"),
    "long alias": (f"a: &a {'b' * 100_000}\nc: [{'*a, ' * 50}]", "over 1 MiB of text"),
    "texts": (multiplying("${aN}" * 9), "over 10,000 values"),
    "lists": (multiplying("[" + "'${..aN}', " * 9 + "]"), "over 10,000 values"),
    "selected": (multiplying("${oc.select:aN}" * 9), "over 10,000 values"),
    "through": (multiplying("{b: '" + "${aN.b}" * 9 + "'}", "{b: c}"), "over 10,000 values"),
    "chain": ("".join(f"a{n}: ${{a{n + 1}}}\n" for n in range(999)), "limit of 32 levels"),
    "braces": ("a: " + "${" * 2000 + "b" + "}" * 2000, "limit of 32 levels"),
    "circle": ("a: ${b}\nb: ${a}", "Recursive interpolation"),
    "nul": ('run: {dir: "a\\0"}', "run.dir: holds a NUL"),
}
OVERRIDES = {
    "workers": ("rollout.workers=1e9", "rollout.workers: must be at most 8192,"),
    "steps": ("run.steps=1e30", f"run.steps: must be at most {2**63 - 1},"),
    "samples of a prompt": ("data.samples_per_prompt=1e6", "at most 4096,"),
    "samples of a step": ("data.prompts_per_step=4096 data.samples_per_prompt=99", "is 262,144"),
    "epochs": ("algorithm.epochs=1e9", "at most 1000,"),
    "staleness": ("algorithm.max_staleness=1e9", "at most 1000,"),
    "deep key": ("a." * 2000 + "a=1", "limit of 32 levels"),
    "number": ("rewards.a.concurrency=" + "9" * 400, "the number is too large"),
    "home": ("run.dir=~nobody-here/run", "start it with ~/"),
}
