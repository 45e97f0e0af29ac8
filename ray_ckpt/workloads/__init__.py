"""The kinds of program that the lifecycle snapshots. Each implements Workload."""
