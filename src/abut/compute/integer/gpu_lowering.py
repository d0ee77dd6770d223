def lower_for_gpu(*a):
    raise NotImplementedError
