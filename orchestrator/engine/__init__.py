"""Runs a sweep on Ray: the cluster, the Tune search, the Train worker group, and Ray jobs."""
