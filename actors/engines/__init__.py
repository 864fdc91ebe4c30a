"""The engines that run the target, behind one protocol. Only the registry knows their names."""
