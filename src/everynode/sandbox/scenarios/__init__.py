"""The demo's scenarios. Each is a function that provokes a fault in a sandbox, and returns measurements."""
