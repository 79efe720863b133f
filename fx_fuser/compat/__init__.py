"""Every use and every patch of torch's private APIs, so that a new release of torch changes only this folder."""
