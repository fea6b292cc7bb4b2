"""How the policy's weights reach the engines, without passing the driver or a disk."""
