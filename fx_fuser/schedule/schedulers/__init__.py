"""One scheduler to a file. Each proposes schedules for the nests that it knows, its best guess first."""
