from jit_kernels.families import family_called


def recipe_of(name, suffix=".cu"):
    return family_called(name).kernels._recipes[suffix]
