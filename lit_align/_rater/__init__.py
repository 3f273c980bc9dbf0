"""A model of users' thumbs, which rests on what the starting model makes of a reply."""
