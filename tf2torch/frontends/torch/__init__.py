"""The user's torch model: build it, describe it, fill it. torch is imported only when these run."""
