"""From a target's config and the hardware to settings, memory and hours."""
