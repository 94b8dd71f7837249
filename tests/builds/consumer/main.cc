bool model_is_right();

int main() { return model_is_right() ? 0 : 1; }
