foreground_by_chance: true
