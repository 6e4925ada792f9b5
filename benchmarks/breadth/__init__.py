"""Every public call and command, on a small and a large input, beside its fastest peer."""
