"""The package version. A checkout may have no installed metadata, or that of another release."""

VERSION = "0.6.0"
