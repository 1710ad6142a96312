from bluefog_lite import *  # noqa: F403
