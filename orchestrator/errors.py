class ConfigError(ValueError):
    """The config or the command line is wrong; the message names the key and the remedy."""


class RunError(RuntimeError):
    """The run failed for a reason that the message states in full."""


class DivergedError(RunError):
    """A member's loss stopped being finite."""


class WorkerLostError(RunError):
    """A process or node died or hung. Restarting from a checkpoint may help."""


class DeviceFaultError(WorkerLostError):
    """A GPU failed, after which its process cannot use it again."""
