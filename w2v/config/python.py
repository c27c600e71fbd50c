import importlib


def compose(command, settings):  # goes once its importers use w2v.api.resolve
    return importlib.import_module("w2v.api").resolve(command, settings)
