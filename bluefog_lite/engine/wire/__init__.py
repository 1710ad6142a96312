"""What travels between two ranks, and what a rank keeps for each peer.

`frames` has the formats. `link` sends frames and payloads to one peer, and `messages` reads the
payloads that arrive. `control` carries everything else, such as the reasons in `failure`.
"""
