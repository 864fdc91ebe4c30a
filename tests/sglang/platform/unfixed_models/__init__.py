"""Our model package without the copy of Gemma 3's taps, to show that the start-up check notices."""
