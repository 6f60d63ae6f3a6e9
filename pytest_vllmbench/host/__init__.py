"""GPU and host sensors, and locks on devices."""
