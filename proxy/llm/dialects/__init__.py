"""The wire formats. Each says where a request keeps its tools and its limits, and where a reply keeps its usage."""
