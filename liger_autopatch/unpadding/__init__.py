"""Running a model's body on a padded batch's real tokens: the flat call, its proof, and the watch on its results."""
