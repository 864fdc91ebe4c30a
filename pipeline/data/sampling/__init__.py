"""Which samples and anchors each step trains on."""
