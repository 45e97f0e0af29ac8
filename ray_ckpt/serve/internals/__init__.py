"""Every use of Ray's private API, except the autoscaler's."""
