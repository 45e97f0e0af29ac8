class ConfigArgumentMerger:
    def __init__(self, parser):
        self.store_true_actions, self.unsupported_actions = [], {}
