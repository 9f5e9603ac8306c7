"""Every use of torch's private API, so that a new torch release can break only this package."""
