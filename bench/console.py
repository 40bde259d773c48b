def measure(setting):
    yield from ()
