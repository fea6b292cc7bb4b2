"""Do a foreign critic and reference learn as well as native ones?"""
