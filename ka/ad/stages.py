from ka.launch.overloads import Overload as Stage  # ALIAS


def stage_of(overload: Stage, device: object) -> Stage:
    return overload
