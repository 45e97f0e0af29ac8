"""The helper, which takes the steps of inside/ for a process that is not Python."""
