"""What the cluster, rather than the job, can do to a sweep."""


class Lost(Exception):
    """A worker or a node went away. The trial says nothing about the job, and can be tried again."""


class Busy(Exception):
    """The cluster has not granted the reservation yet."""


class BudgetSpent(Exception):
    """The sweep's `budget` is over."""
