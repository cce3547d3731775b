# The paper's ablation without a teacher.
teacher: ""
