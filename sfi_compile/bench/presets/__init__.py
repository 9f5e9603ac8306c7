"""`sfi bench --only presets`: each preset's speed and fidelity, from one run with no seeded trips."""
