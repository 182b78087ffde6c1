"""`vision`: a faster patch embedding for a vision tower, and a faster way to find its tokens' rotary positions."""
