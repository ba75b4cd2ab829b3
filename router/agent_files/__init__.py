"""The prompts, rules, skills and thinkers that the team writes."""
