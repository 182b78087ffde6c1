"""Gives a tower one attention call for all its images, and with that a layer plan. Start at `pattern.py`.

Such a tower lays the patches of all images end to end, and passes its layers the offsets at which each "segment"
begins: an image, a frame, a window or a piece of audio.
"""
