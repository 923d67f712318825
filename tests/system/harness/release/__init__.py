"""Support code for the release tests: packages, containers and the Compose lab."""
