import js from "@eslint/js";
import globals from "globals";

const NO_MARKUP = "Users' text must stay text. Their HTML belongs in outputs/report.js.";

export default [
  { ignores: ["refloat_gateway/dashboard/vendor/"] },
  js.configs.recommended,
  {
    languageOptions: { globals: globals.browser },
    rules: {
      eqeqeq: "error",
      "no-eval": "error",
      "no-new-func": "error",
      "no-restricted-properties": [
        "error",
        ...["innerHTML", "insertAdjacentHTML", "write"].map((property) => ({ property, message: NO_MARKUP })),
      ],
      "no-restricted-syntax": [
        "error",
        { selector: "TemplateElement[value.raw=/innerHTML|srcdoc/i]", message: NO_MARKUP },
      ],
      "no-unused-vars": ["error", { argsIgnorePattern: "^_" }],
      "no-var": "error",
      "prefer-const": "error",
    },
  },
];
