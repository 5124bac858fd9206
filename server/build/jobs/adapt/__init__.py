"""The model as the engines get it, where that differs from the file that was uploaded."""

from duolane.server.build.jobs.adapt.steps import adapt

__all__ = ["adapt"]
