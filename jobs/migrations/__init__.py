"""What earlier releases stored, in today's form. Nothing outside this room knows that there were any."""
