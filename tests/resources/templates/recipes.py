def build(client, name, *scripts, base="minimal", publish=True, log=None, **parts):
    """Each script is a step. Returns the build once it has succeeded."""
    steps = [{"name": f"step{number}", "run": script} for number, script in enumerate(scripts)]
    recipe = {"base": base, **parts, "build": {"steps": steps} | parts.get("build", {})}
    queued = client.templates.build(name, recipe, publish=publish)
    return client.templates.wait(queued.id, None if log is None else log.extend)


def states(build):
    return [step.state for step in build.steps]
