"""Stand-ins for hosts that we lack: an NVML library, sysfs trees, and engines of our own."""
