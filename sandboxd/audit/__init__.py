"""What goes on inside a jail, observed from outside it."""
