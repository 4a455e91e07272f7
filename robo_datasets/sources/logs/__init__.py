"""A robot's own logs, in which each sensor has its own clock: ROS bags, MCAP, and folders of video and tables."""
