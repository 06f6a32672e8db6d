"""How the engine runs on each device, and every compiler workaround with its cause."""
