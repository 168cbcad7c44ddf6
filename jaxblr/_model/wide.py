"""Far more features than rows."""


def suits(settings, data, proportional):
    return False


def posterior(settings, rows, inner, dtype):
    raise NotImplementedError
