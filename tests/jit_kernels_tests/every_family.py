from importlib import import_module


def family_called(name):
    return import_module(f"jit_kernels.families.{name}.plan").FAMILY


def recipe_of(name, suffix=".cu"):
    return family_called(name).kernels._recipes[suffix]
