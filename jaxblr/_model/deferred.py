"""A factor for each output, which is made when it is needed."""


def posterior(settings, data, dtype):
    raise NotImplementedError


def updated_triangles(post, rows):
    raise NotImplementedError
