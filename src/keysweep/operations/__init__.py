"""The library's calls. Each describes a job and hands it to the engine."""
