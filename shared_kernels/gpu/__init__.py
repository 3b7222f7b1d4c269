"""Running compiled GPU code, whichever compiler made it."""
