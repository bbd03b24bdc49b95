"""Plugins that pip has installed, and those in the home's plugins folder."""
