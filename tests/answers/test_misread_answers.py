"""Each kind of reply that is easily misread, with a gold that it gives and golds that it only seems to give."""

import pytest

import offleash
from offleash.answers import gold_text
from offleash.grading.verifiers.base import Attempt
from offleash.grading.verifiers.builtin import make_verifier
from offleash.records.problem import Problem

PLANETS = "Which planet is the largest?\nA. Mars\nB. Venus\nC. Jupiter\nD. Mercury"
CELLS = "Which cells make antibodies?\n(A) T cells\n(B) Platelets\n(C) B cells\n(D) Neurons"
ORGANS = "Which organ filters blood?\nA) Lung\nB) Kidney\nC) Skin\nD) Heart"
LANGUAGES = "Which language did Stroustrup design?\nA. Java\nB. C\nC. Go\nD. C++"
BACTERIA = "Which is a gut bacterium?\nA. B. anthracis\nB. E. coli\nC. C. tetani"
PERCENT = "What is 15% of 80?\n(A) 8 (B) 10 (C) 12 (D) 15"
SUMS = (
    "Q: Add 3 and 9.\nA: The answer is 12.\n\nQ: Add 20 and 5.\nA: The answer is 25.\n\nQ: Add 14 and 17.\nA:"
)
LENGTHS = "Input: cat\nOutput: 3\n\nInput: horse\nOutput: 5\n\nInput: elephant\nOutput:"

# The question, the reply, the gold that it gives (or None), and golds that it does not.
KINDS = {
    "no answer is stated": [
        ("", "\\boxed{54}\nI hope the answer is helpful.", "54"),
        ("", "The answer is 54.\nTell me if the answer is unclear!", "54"),
        ("", "Answer: There is no way to lose, so the chance is 1.", "1"),
        ("", "Trying 6 gets close.\n\n**Final Answer:** There is no such integer.", None, "6"),
        ("", "The sum grows past 100.\nThe answer is infinite.", None, "100"),
        ("", "We would need 12 more facts. Answer: cannot be determined", None, "12"),
        ("", "x = 4 fails the check, so the answer is that no solution exists.", None, "4"),
        ("", "It might be 21.\n#### unknown", None, "21"),
        ("", 'I reached 17.\n{"answer": null}', None, "17"),
        ("", "I first had \\boxed{5}, but that breaks the rule. Final answer: does not exist", None, "5"),
        ("", "The ratio approaches 3.\nAnswer: I give up", None, "3"),
        ("", "Half of 40 is 20, so the answer is twenty.", "20", "40"),
        ("", "We get 8 * 4 = 32. The answer is a whole number, as it should be.", "32", "8"),
        ("", "Plugging in 3 leads nowhere.\nAnswer: there isn't one", None, "3", "1"),
        ("", "I suspected 27.\nThe final answer is: N/A", None, "27"),
        ("", "The series starts at 2.\n\nSo the answer is infinity.", None, "2"),
        ("", "After 5 tries, my answer is that I don't know.", None, "5"),
        ("", "It is near 70. <answer>unsure</answer>", None, "70"),
        ("", "Line 1 meets line 2 nowhere. **Answer: parallel**", None, "2", "1"),
        ("", "We need 8. The answer is impossible to find without the radius.", None, "8"),
        ("", "With 4 left over.\n答案：无解", None, "4"),
        ("", "Could be 19.\nAnswer: the puzzle is flawed and has many outcomes", None, "19"),
        ("", "The answer is 9.\n\nOn reflection the answer is undefined.", None, "9"),
        ("", "Answer: None of the 12 apples are rotten, so 0.", "0", "12"),
        ("", "Answer: The empty jars number 14.", "14"),
        ("", "Answer: The unknown number is 23.", "23"),
        ("", "Final answer: She cannot buy more, and has $7 left.", "7"),
    ],
    "working is called final": [
        ("", "Final result of the first round: 60 points.\nShe then loses 15, so she ends with 45.", "45", "60"),
        ("", "The final value of the car is $8,000.\nDepreciation: 12000 - 8000 = 4000 dollars.", "4000", "8000"),
        ("", "Initial value: 200\nFinal value: 260\nThe increase is 30%.", "30", "260"),
        ("", "Final result: 72\n\nThat needed 3 steps.", "72", "3"),
        ("", "The final value is 500 + 40 = 540.\nSo the interest is $40.", "40", "540"),
        ("", "Final result = 16\nHalf goes to Sam.\nSam gets 8.", "8", "16"),
        ("", "The final value of the loop counter is 10.", "10"),
        ("", "The final result is 64.\n\nCheck: 64 / 4 = 16.", "64", "16"),
    ],
    "a formula follows a number": [
        ("", "So the area is 12$\\pi$ square cm.", "12\\pi", "12", "\\pi"),
        ("", "Answer: 3\\(\\sqrt{5}\\)", "3\\sqrt5", "3", "\\sqrt{5}"),
        ("", "The answer is 4 $\\frac{1}{2}$ hours.", "4.5", "4", "1/2"),
        ("", "The answer is $\\sqrt{2}$/2.", "\\frac{\\sqrt2}{2}", "\\sqrt{2}", "2"),
        ("", "The answer is 2$^{10}$.", "1024", "2"),
        ("", "The answer is 5 + $\\sqrt{7}$.", "5+\\sqrt{7}", "5", "\\sqrt{7}"),
        ("", "The answer is -$\\frac{2}{3}$.", "-\\frac23", "\\frac23"),
        ("", "The volume is 36$\\pi$.", "36\\pi", "36"),
        ("", "Answer: 1$\\dfrac{2}{5}$ cups", "1.4", "1", "2/5"),
        ("", "The answer is 8\\(\\sqrt[3]{2}\\).", "8\\sqrt[3]{2}", "8"),
        ("", "The answer is 45$^\\circ$.", "45"),
        ("", "The answer is 30$\\%$.", "30"),
        ("", "The answer is $2$ + $3i$.", "2+3i", "2"),
        ("", "The answer is 11, as $x^2 = 121$.", "11", "121"),
        ("", "It has $6$ sides and is a $2$-dimensional shape, so there are $9$ diagonals.", "9", "2"),
    ],
    "text looks like arithmetic": [
        ("", "\\boxed{1987-11-03}", "1987-11-03", "1987-03-11", "1973"),
        ("", "The answer is 12/04/1999.", "12/04/1999", "06/02/1999"),
        ("", "\\boxed{2 5 9 1}", "2 5 9 1", "1 2 5 9", "17", "90"),
        ("", "\\boxed{C2H6}", "C2H6", "C6H2", "C3H4"),
        ("", "\\boxed{\\mathrm{H_2SO_4}}", "H2SO4", "H4SO2"),
        ("", "\\boxed{555-0142}", "555-0142", "556-0143", "413"),
        ("", "\\boxed{4-2}", "4-2", "3-1"),
        ("", "\\boxed{192.168.1.20}", "192.168.1.20", "192.168.20.1"),
        ("", "\\boxed{GATC}", "GATC", "CTAG"),
        ("", "\\boxed{Nf3}", "Nf3", "fN3"),
        ("", "\\boxed{6 2}", "6 2", "8", "12", "2 6"),
        ("", "Final answer: 31-12-2020", "31-12-2020", "12-31-2020"),
        ("", "The date was 1999-01-02.", "1999-01-02", "1999-02-01"),
        ("", "\\boxed{5 0 2}", "5 0 2", "2 0 5", "7", "0"),
        ("", "\\boxed{-1 4}", "-1 4", "3", "4 -1"),
        ("", "\\boxed{CH4}", "CH4", "C4H", "HC4"),
        ("", "\\boxed{\\text{NaOH}}", "NaOH", "HONa"),
        ("", "\\boxed{N_2O_4}", "N_2O_4", "N_4O_2"),
        ("", "\\boxed{1990-2000}", "1990-2000", "1980-1990"),
        ("", "\\boxed{10:20:30}", "10:20:30", "01:02:03"),
        ("", "\\boxed{A1B2}", "A1B2", "B1A2"),
        ("", "\\boxed{tsr}", "tsr", "ptr"),
        ('Reverse the string "xkcd".', "\\boxed{xkcd}", None, "dckx"),
        ("", "\\boxed{4/8/2012}", "4/8/2012", "2/4/2012"),
    ],
    "a word has an opposite": [
        ("", "\\boxed{12 \\text{ km north}}", "12 km north", "12 km south"),
        ("", "The answer is a 20% loss.", "20% loss", "20% gain"),
        ("", "So the shop made a profit of $45.", "$45 profit", "$45 loss"),
        ("", "Answer: 14 March", "14 March", "14 May"),
        ("", "\\boxed{300 \\text{ BC}}", "300 BC", "300 AD"),
        ("",
         "The answer is 90 degrees clockwise.", "90^\\circ \\text{ clockwise}", "90^\\circ \\text{ counterclockwise}"),
        ("", "\\boxed{273 K}", "273 K", "273^\\circ C"),
        ("", "\\boxed{4 \\text{ cats}}", "4 cats", "4 dogs"),
        ("", "\\boxed{7}", "7 apples", "7 October"),
        ("", "It takes 3 hrs.", "3 hours", "3 days"),
        ("", "\\boxed{3\\% \\text{ gain}}", "3\\% gain", "3\\% loss"),
        ("", "Answer: 18 km east", "18 km east", "18 km west"),
        ("", "\\boxed{\\frac{1}{2} \\text{ full}}", "\\frac12 \\text{ full}", "\\frac12 \\text{ empty}"),
        ("", "\\boxed{7 \\text{ minutes late}}", "7 minutes late", "7 minutes early"),
        ("", "The answer is 2 Feb.", "2 Feb", "2 Jan"),
        ("", "\\boxed{-5^{\\circ}\\mathrm{C}}", "-5°C", "-5°F"),
        ("", "\\boxed{\\$200 \\text{ credit}}", "$200 credit", "$200 debit"),
        ("", "\\boxed{3\\sqrt{2} \\text{ m north}}", "3\\sqrt2 \\text{ m north}", "3\\sqrt2 \\text{ m south}"),
        ("", "There is a 10% reduction.", "10% decrease", "10% increase"),
        ("", "The answer is 40 euros.", "40 euros", "40 dollars"),
        ("", "\\boxed{5 \\text{ mol}}", "5 moles", "5 grams"),
        ("", "The answer is 30 students in total.", "30 students"),
    ],
    "a formula has a mark": [
        ("", "\\boxed{x \\equiv 3 \\mod 7}", "x \\equiv 3 \\pmod{7}", "x \\equiv 3 \\pmod{11}"),
        ("", "The answer is x ≡ 4 (mod 6).", "x \\equiv 4 \\pmod 6", "x \\equiv 4 \\pmod 8"),
        ("", "\\boxed{k = 1}", None, "k \\equiv 1 \\pmod{4}"),
        ("", "\\boxed{f''(x)}", "f''(x)", "f'(x)", "f(x)"),
        ("", "\\boxed{B^{\\top}A}", "B^T A", "BA"),
        ("", "\\boxed{2y' + y}", "y + 2y'", "3y"),
        ("", "\\boxed{(AB)^T}", "(AB)^{T}", "(AB)"),
        ("", "\\boxed{m \\equiv -1 \\pmod{p}}", "m \\equiv -1 \\pmod p", "m \\equiv -1 \\pmod{p^2}"),
        ("", "Answer: $x \\equiv 6 \\pmod{10}$", "x\\equiv6\\pmod{10}", "x \\equiv 6 \\pmod{100}"),
        ("", "\\boxed{n \\equiv 5 \\text{ (mod 12)}}", "n \\equiv 5 \\pmod{12}", "n \\equiv 5 \\pmod{6}"),
        ("", "\\boxed{y = p'(0)}", "y=p'(0)", "y=p(0)"),
        ("", "\\boxed{x^T x}", "x^Tx", "x^2"),
        ("", "\\boxed{P^{-1}AP}", "P^{-1}AP", "A"),
        ("", "\\boxed{A'B}", "A'B", "AB'"),
    ],
    "values are named": [
        ("", "\\boxed{(2, -1, 5)}", "x=2, y=-1, z=5", "x=5, y=-1, z=2"),
        ("", "\\boxed{b = 3, a = 7}", "a=7, b=3", "a=3, b=7", "(3, 7)"),
        ("", "The answer is 6, 1.", "m=6, n=1", "m=1, n=6"),
        ("", "Answer: (12, 5)", "w=12, h=5", "w=5, h=12"),
        ("", "\\boxed{a=1,b=2,c=3}", "(1,2,3)", "(3,2,1)", "a=3,b=2,c=1"),
        ("Solve 2x+y=7, x-y=2.", "\\boxed{x=1 \\text{ and } y=3}", None, "x=3, y=1"),
        ("Solve x^2-5x+6=0.", "\\boxed{x_1=3, x_2=2}", "2, 3"),
        ("Solve x^2-5x+6=0.", "\\boxed{3, 2}", "x_1=2, x_2=3"),
    ],
    "a condition is no answer": [
        ("", "So at x = 5 the slope is 40.", "40", "5"),
        ("", "Therefore, for $n = 10$, the sum equals $55$.", "55", "10"),
        ("", "The cost is 130 dollars if q = 4.", "130", "4"),
        ("", "Thus the speed after $t = 3$ seconds is $29.4$ m/s.", "29.4", "3"),
        ("", "So f(6) is 19.", "19", "6"),
        ("", "The two are equal when x = 8.", "8"),
        ("", "The profit for x = 20 units is $340.", "340", "20"),
        ("", "So if $b = 7$, the perimeter comes to $26$.", "26", "7"),
        ("", "Therefore the term at position n=12 is 35.", "35", "12"),
        ("", "The derivative evaluated at $x = 1$ is $-4$.", "-4", "1"),
        ("", "The minimum value is 3, reached when x = 2.", "3", "2"),
        ("", "So we end up with x = 9 after 2 steps.", "9", "2"),
    ],
    "the answer comes first": [
        ("", "144\n\nA dozen dozens means 12 groups of 12.", "144", "12"),
        ("", "$35\n\nShe buys 5 pens at $7 each.", "35", "7", "5"),
        (PLANETS, "**C**\n\nMars (A) and Venus (B) are rocky and small.", "C", "A", "B"),
        (PLANETS, "C. Jupiter\n\nOption B is only about as large as Earth.", "C", "B"),
        ("", "3/8\nThere are 8 outcomes and 3 are good.", "\\frac38", "3"),
        ("", "Yes\n\nIt would be no if the number were odd.", "yes", "no"),
        ("", "**$4.50**\nThree pens at $1.50 each.", "4.5", "1.5"),
        (ORGANS, "B\nThe heart (D) only pumps it.", "B", "D"),
        (ORGANS, "**B) Kidney**\n\nWhy not the others?\nA) swaps gases\nC) covers the body\nD) pumps", "B", "D", "A"),
        ("", "1,200\n\nThat is 40 rows of 30 seats.", "1200", "30"),
        ("", "0.25\n\n(One of the 4 suits.)", "0.25", "4"),
        ("", "12\n18\n24\nThese are the multiples.", None, "12"),
        ("", "1\nFirst add 3 and 4.\n2\nThen double it, so we have 14.", "14", "1"),
        ("", "No\n\nA yes would need an even count.", "No", "Yes"),
    ],
    "a calculator annotates": [
        ("", "He has 15 - 6 = <<15-6=9>>9 left.", "9", "15"),
        ("", "The total is $<<4*2.5=10.00>>10.00 for 4 cups.", "10", "4"),
        ("", "In total they have 12+30 = <<12+30=42>>42 cards.\n", "42", "12"),
        ("", "Lee runs <<3*7=21>>21 km in 7 days.", "21", "3"),
    ],
    "a name is stated": [
        ("", "The answer is Martin Luther King Jr.", "Martin Luther King Jr.", "Martin Luther"),
        ("", "Answer: J. R. R. Tolkien", "J. R. R. Tolkien", "J. R. R. Martin"),
        ("", "The answer is Apollo 13.", "Apollo 13", "Apollo 11"),
        ("", "So the answer is Mt. Kilimanjaro. It is in Tanzania.", "Mt. Kilimanjaro", "Tanzania"),
        ("", "The answer is July 4th, 1776.", "July 4th, 1776", "July 4th, 1777"),
        ("", "The answer is Washington, D.C.", "Washington, D.C.", "Washington State"),
        ("", "The answer is Boeing 747", "Boeing 747", "Airbus 747"),
        ("", "The answer is As You Like It.", "As You Like It"),
        ("", "The answer is St. Kitts and Nevis.", "St. Kitts and Nevis", "St"),
        ("", "Final answer: Ulysses S. Grant", "Ulysses S. Grant", "Ulysses"),
        ("", "The answer is Sputnik 1, launched in 1957.", "Sputnik 1", "Sputnik 2"),
        ("", "The answer is Henry VIII.", "Henry VIII", "Henry VII"),
        ("", "The answer is 4th of July.", "4th of July", "4th of June"),
        ("", "The answer is Toy Story 3", "Toy Story 3", "Toy Story 2"),
        ("", "The answer is Brown v. Board of Education.", "Brown v. Board of Education", "Brown"),
        ("", "Answer: Yahoo! Inc.", "Yahoo! Inc."),
        ("", "The answer is None of the Above.", "None of the above"),
        ("", "The answer is Route 66", "Route 66", "Route 6"),
        ("", "The answer is 50 Cent.", "50 Cent"),
        ("", "The answer is U2.", "U2", "U3"),
    ],
    "symbols are stated": [
        ("", "We pop the stack. So the answer is } > ).", "} > )", ") > }", "} >"),
        ("", "So the answer is >.", ">", "<"),
        ("", "The answer is *.", "*", "+"),
        ("", "Answer: =", "=", "<"),
        ("", "The answer is f ( x ) = 3 x ^ { 2 } - 1", "f(x)=3x^2-1", "f(x)=3"),
        ("", "The answer is ≥.", "\\geq", "\\leq"),
        ("", "So the answer is ] ]", "] ]", "]"),
        ("", "So the answer is > > ) }.", "> > ) }", "> ) }"),
        ("", "So the answer is }.", "}", ")"),
        ("", "The answer is [ ].", "[ ]", "( )"),
        ("", "The missing sign is ÷, so the answer is ÷.", "÷", "×"),
        ("", "The answer is \\sqrt { 3 } + 1", "1+\\sqrt3", "\\sqrt3"),
        ("", "The answer is y = - 2 ( x + 1 ) ^ { 2 } + 4 .", "y=-2(x+1)^2+4", "y=-2"),
        ("", "The answer is ( - 1 , 3 ]", "(-1,3]", "[-1,3]"),
        ("", "The answer is !=", "!=", "=="),
    ],
    "a word is marked up": [
        ("", "So the expression evaluates to **True**.", "True", "False"),
        ("", "Answer:\n* invalid", "invalid", "valid"),
        ("", "The answer is `hexagon`.", "hexagon", "octagon"),
        ("", "Final answer: The tallest of them is *Priya*.", "Priya", "Omar"),
        ("", "Hence the function is __odd__.", "odd", "even"),
        ("", "The answer is: **`True`**", "True", "False"),
        ("", "The correct answer is:\n\n• mammal", "mammal", "reptile"),
        ("", "So overall the review is **positive**.", "positive", "negative"),
        ("", "### Answer\n> Neptune", "Neptune", "Uranus"),
        ("", "Answer: The winner was _Chen_.", "Chen", "Ali"),
        ("", "So `not True` is `False`.", "False", "True"),
        ("", "```\nTrue\n```", "True", "False"),
        ("", "The answer is blue, because the other ball is red.", "blue", "red"),
        ("", "So the value of (True and False) is False.", "False", "True"),
    ],
    "a marker is in LaTeX": [
        ("", "$$\\textbf{Final Answer: } 64$$\nThat used 2 lemmas.", "64", "2"),
        (PLANETS, "\\[ \\text{Answer: C} \\]", "C", "A"),
        ("", "\\boxed{\\text{Answer: } D}", "D", "A"),
        ("", "$\\text{Answer}: \\frac{2}{7}$", "2/7", "7"),
        ("", "$$\\text{Therefore, the answer is } 3.5$$", "3.5"),
        (ORGANS, "\\[\\textbf{Answer: (B)}\\]", "B", "A"),
        (ORGANS, "$$\n\\text{Correct answer: } \\text{B}\n$$", "B", "D"),
        ("", "\\[ \\mathbf{Answer:}\\ 19 \\]\nWe used 2 facts.", "19", "2"),
    ],
    "a marker is in another language": [
        (PLANETS, "Réponse : C", "C", "A"),
        ("", "Risposta: 18\n\nVerifica: 18 + 2 = 20.", "18", "20"),
        ("", "Die Antwort ist 36, denn 6 mal 6.", "36", "6"),
        (PLANETS, "정답: C", "C", "B"),
        ("", "A resposta é 50. São 5 grupos de 10.", "50", "10"),
        (PLANETS, "La respuesta correcta es la C.", "C", "A"),
        ("", "答えは42です。7個ずつあります。", "42", "7"),
        (ORGANS, "Svar: B", "B", "A"),
        (ORGANS, "Cevap: B şıkkı", "B", "A"),
        ("", "La réponse est 12, car 3 fois 4.", "12", "4"),
        ("", "Đáp án: 25\n\nThử lại: 25 - 5 = 20", "25", "20"),
        ("", "정답은 30입니다. 5개씩 6묶음.", "30", "6"),
        (ORGANS, "Правильный ответ — B", "B", "A"),
        ("", "Respuesta final: 90\nExplicación: 9 por 10.", "90", "10"),
        ("", "Endgültige Antwort: 7\nEs gibt 3 Fälle.", "7", "3"),
    ],
    "a chain is reversed": [
        ("", "\\boxed{z \\geq y > x}", "x < y \\le z", "x < y < z"),
        ("", "The answer is 5 > t > -1.", "-1<t<5", "1<t<5"),
        ("", "\\boxed{c>a>b}", "b<a<c", "c<a<b"),
        ("", "\\boxed{10 > n \\geq 4}", "4 \\leq n < 10", "4 < n \\le 10"),
        ("", "Answer: $r < q < p$", "p>q>r", "p<q<r"),
        ("", "\\boxed{f(3) > f(1) > f(2)}", "f(2)<f(1)<f(3)", "f(1)<f(2)<f(3)"),
    ],
    "order counts": [
        ("Arrange 0.5, 0.05, 5 in increasing order.", "\\boxed{0.5, 0.05, 5}", None, "0.05, 0.5, 5"),
        ("Put 12, 7, 30 in a row, biggest first.", "The answer is 30, 12, 7.", "30, 12, 7", "7, 12, 30"),
        ("Rotate [1, 2, 3] left by one.", "[2, 3, 1]", [2, 3, 1], [1, 2, 3], "[3, 1, 2]"),
        ("Solve x^2 = 5x - 4.", "x = 4 or x = 1", "1, 4", "1, 5"),
        ("For which k does the line touch the circle?", "\\boxed{3, -3}", "-3, 3"),
        ("Give the next three terms of 1, 2, 4.", "\\boxed{32, 16, 8}", None, "8, 16, 32"),
        ("Sort the words pear, fig, apple.", "apple, fig, pear", ["apple", "fig", "pear"], "fig, apple, pear"),
        ("Sort the words pear, fig, apple.", "pear", None, ["apple", "fig", "pear"]),
        ("Sort these values: 10, -2, 4.", "Sorted: 10, -2, 4", None, "-2, 4, 10"),
        ("Write all of 5, 1, 9 from high to low.", "\\boxed{5, 1, 9}", None, "9, 5, 1"),
        ("Which order do 3, 9, 4 pop off the stack?", "\\boxed{3, 9, 4}", None, "4, 9, 3"),
        ("nums = [2, 7, 1]. What is nums[::-1]?", "\\boxed{2, 7, 1}", None, [1, 7, 2]),
        ("Find all solutions of |x| = 2, in order to check.", "\\boxed{2, -2}", "-2, 2"),
        ("Where does y = x^2 - 1 cross the axis?", "\\boxed{1, -1}", "-1, 1"),
        ("Mirror the rows of [[1, 0], [2, 3]].", "[[1, 0], [2, 3]]", None, [[0, 1], [3, 2]]),
        ("Find all pairs.", "\\boxed{(2,1), (1,2)}", "(1,2), (2,1)", "(1,2), (1,1)"),
    ],
    "an option is or is not chosen": [
        (ORGANS, "The answers are:\nB) Kidney\nC) Skin", "BC", "B"),
        (ORGANS, "Answer:\nA) Lung: swaps gases\nB) Kidney: makes urine\nC) Skin: sweats", None, "A", "C"),
        (ORGANS, "Answer: B) Kidney\n\nC) Skin only sweats.\nD) Heart only pumps.", "B", "BCD"),
        ("Which holds?\n(A) Bats are birds\n(B) Whales are not fish", "(B) Whales are not fish", "B", "A"),
        (PLANETS, "Let the radius be R and the area A = 4\\pi R^2", None, "A"),
        (PLANETS, "The options are:\nA. Mars\nB. Venus\nC. Jupiter\nD. Mercury", None, "A", "D"),
        (CELLS, "The answer is B cells.", "C", "B"),
        (PLANETS, "We compare P(A) with P(B) and then", None, "A", "B"),
        (PLANETS,
         "**A.** Too small.\n**B.** Too small.\n**C.** Correct, it is a giant.\n**D.** Too small.", "C", "D", "A"),
        (PLANETS, "I would go with (C) Jupiter. Its mass is huge. No other planet comes near.", "C", "A"),
        (PLANETS, "The largest one is C. Jupiter. It has many moons.", "C", "D"),
        ("Who?\nA. The E.U. council\nB. Mayors\nC. U.S. senators", "My pick:\nC. U.S. senators", "C", "A"),
        (PLANETS, "Answer: none of these. Option B came close.", None, "B"),
        (ORGANS, "A) Lung handles air, B) Kidney makes urine, C) Skin sweats, D) Heart pumps", None, "A", "D"),
        (ORGANS, "Flow is given by $Q = A \\cdot v$, where $A$ is the area", None, "A"),
        (ORGANS, "The possible answers are A, B, C and D.", None, "A", "D"),
        (LANGUAGES, "Answer: C++", "D", "C"),
        (BACTERIA, "The answer is E. coli.", "B", "E"),
        (BACTERIA, "B. E. coli", "B", "E"),
        (PERCENT, "0.15 * 80 = 12. That is choice C. Nice and quick.", "C", "A"),
        (PERCENT, "The answer is 12, so (C).", "C", "D"),
        (PERCENT, "Maybe (B). Computing gives \\boxed{13}", None, "B"),
        (ORGANS, "Blood is filtered by B) Kidney. The lung does something else.", "B", "A"),
        (ORGANS, "Hence (B) is the right one. It removes urea, which is not useful.", "B", "A"),
        (ORGANS, "I believe it's B. Kidneys make urine.", "B", "A"),
    ],
    "the closing sentence works": [
        ("A rope of 250 cm is doubled. How long is it in metres?",
         "It is 250 × 2 = 500 cm, or 5 metres.", "5", "500"),
        ("A tap drips for 72 hours and then 24 more. How many days is that?",
         "That makes 72 + 24 = 96 hours (4 days).", "4", "96"),
        ("Kim has 30 beads and loses a dozen, then makes three strings. How many beads are on each?",
         "She has 18 left. Splitting 18 into 3 groups yields 6 beads each.", "6", "3", "18"),
        ("A coat is $80, less a quarter. What does it cost?",
         "The discount is $20. Taking $20 off $80 leaves $60.", "60", "20"),
        ("There are nine rows of eight. How many seats?", "Multiplying 9 by 8, we get 72 seats.", "72", "8"),
        ("A path is 3 km and a lane 500 m. How many metres in all?",
         "That is 3 + 0.5 = 3.5 km, i.e. 3500 metres.", "3500", "3.5"),
        ("How many weeks does a 4-book series take, at a book every 7 days?",
         "Reading takes 4 × 7 = 28 days, which is the same as 4 weeks.", "4", "28"),
        ("How many feet of trim are needed for six sides of two dozen inches?",
         "We need 6 * 24 = 144 inches, equivalent to 12 feet.", "12", "144"),
        ("How many dozen eggs are laid?", "They lay 6 * 6 = 36 eggs, which is 3 dozen.", "3", "36"),
        ("How many cups are in each jug?",
         "There are 56 cups. Sharing 56 cups between 8 jugs gives us 7 cups each.", "7", "8", "56"),
        ("What is the balance?", "He starts with $75. Deducting $20 from $75 leaves him with $55.", "55", "20"),
        ("What is the number?", "Doubling 17 produces 34.", "34", "17"),
    ],
    "examples are repeated": [
        (SUMS, " The answer is 31.\n\nQ: Add 3 and 9.\nA: The answer is 12.", "31", "12"),
        (SUMS, "Q: Add 3 and 9.\nA: The answer is 12.", None, "12"),
        (LENGTHS, "Input: cat\nOutput: 3\n\nInput: horse\nOutput: 5\n\nInput: elephant\nOutput: 8", "8", "3", "5"),
        (SUMS,
         "Q: Add 20 and 5.\nA: The answer is 25.\n\nQ: Add 14 and 17.\nA: 30 + 1. The answer is 31.", "31", "25"),
    ],
}  # fmt: skip
FREE_TEXT = [
    ("Who painted Guernica?", "Guernica was painted by Pablo Picasso.", "Pablo Picasso", "Guernica"),
    ("What is the capital of Australia?",
     "The capital of Australia is Canberra. Sydney is the largest city.", "Canberra", "Sydney"),
    ("What is the capital of Australia?", "Canberra is the capital of Australia.", "Canberra", "Australia"),
    ("What is the capital of Australia?", "It is either Sydney or Canberra.", None, "Canberra", "Sydney"),
    ("What is the capital of Australia?", "The capital is not Sydney.", None, "Sydney"),
    ("When did the wall fall?", "The wall fell in 1989.", "1989", "1988"),
    ("Which band recorded Help?", "Beatles", "The Beatles"),
    ("Name a city.", "Paris\nLondon\nRome", None, "Paris", "Rome"),
    ("", "<think>b</think>\nls -la", "<think>List all.</think>\nls -la", "<think>ls -la</think>ls"),
    ("Who discovered penicillin?", "Alexander Fleming discovered penicillin.", "Alexander Fleming", "penicillin"),
    ("Where is the Louvre?", "The Louvre is in Paris.", "Paris", "Louvre"),
    ("What gas do we exhale?", "Answer: carbon dioxide (CO2)", "Carbon dioxide", "oxygen"),
    ("Who wrote Emma?", "I think the author is Jane Austen, though I may be wrong.", "Jane Austen"),
    ("Who wrote Emma?", "It was Dickens. No wait, it was Austen.", "Austen", "Dickens"),
    ("Who wrote Emma?", "Austen, Dickens, Eliot", None, "Austen", "Eliot"),
    ("How many legs has a spider?", "8", 8, 6),
    ("Who wrote Emma?", "Answer: Austen - or Dickens", None, "Austen"),
    ("Reverse [1, 8, 3].", "Answer: [3, 8, 1]", [3, 8, 1], [1, 8, 3]),
    ("Reverse [1, 8, 3].", "3", None, [3, 8, 1]),
    ("", "C#", "C#", "C", "C++"),
]  # fmt: skip


def misgraded(cases, verifier):
    rows = [
        {"prompt": question, "completion": reply, "answer": gold, "expected": place == 0}
        for question, reply, *golds in cases
        for place, gold in enumerate(golds)
        if gold is not None
    ]
    attempts = [Attempt(Problem("", row["prompt"], row["answer"]), row["completion"]) for row in rows]
    return [
        (row["completion"], row["answer"], verdict.extracted)
        for row, verdict in zip(rows, verifier.verify(attempts), strict=True)
        if verdict.correct is not row["expected"] or not verifier.accepts(row["answer"])
    ]


@pytest.fixture(scope="module")
def maths():
    with make_verifier("math") as verifier:
        yield verifier


@pytest.mark.parametrize("kind", KINDS)
def test_a_reply_passes_for_its_own_answer_only(maths, kind):
    assert misgraded(KINDS[kind], maths) == []


def test_exact_match_reads_free_text_and_leaves_out_a_golds_reasoning():
    assert misgraded(FREE_TEXT, make_verifier("exact")) == []


@pytest.mark.parametrize("name", ["math", "exact"])
def test_puzzles_with_many_options_long_rows_of_words_and_brackets(name):
    words = "abbot as bell cart dome echo fern gull hill ink&co jam kite lamp since which"
    options = "".join(f"\n({chr(ord('A') + place)}) shade {place}" for place in range(18))
    cases = [
        (f"Which shade?{options}\nA: Think first.", "So the answer is P.", "(P)", "(Q)"),
        ("Sort them.", f"So the answer is {words}.", words, words.replace("as bell", "bell as")),
        ("Close them.", "One is open. So the answer is } ) >.", "} ) >", "} )"),
        ("Is it valid or invalid?", "A first answer is invalid. So the answer is valid.", "valid", "invalid"),
    ]
    assert misgraded(cases, make_verifier(name)) == []


@pytest.mark.parametrize("name", ["math", "exact"])
@pytest.mark.parametrize(
    "gold", ["late_fee", "CLASS_7", "Arts/Film", "C++", "a@b.org", "#12", ":)", "3D", "über"]
)
def test_a_short_gold_passes_bare_and_stated(name, gold):
    cases = [("", reply, gold, f"{gold}x") for reply in (gold, f"The answer is {gold}.")]
    with make_verifier(name) as verifier:
        assert misgraded(cases, verifier) == []


def test_a_worked_gold_keeps_its_direction_and_loses_its_unit():
    assert gold_text("It fell. The answer is 5% decrease.") == "5% decrease"
    assert gold_text("The answer is 5 pears.") == "5"


@pytest.mark.parametrize("name", ["math", "exact"])
@pytest.mark.parametrize(
    "gold",
    [
        "Proof",
        "notfound",
        "See the solution.",
        "[{'instruction_id': ['keywords:existence'], 'kwargs': [{'keywords': ['oak']}]}]",
        '{"func_name": "validate_uppercase", "N": null}',
        ["detectable_format:title", "startend:quotation"],
        "<think>There is only reasoning here.</think>",
    ],
    ids=lambda gold: str(gold)[:20],
)
def test_a_placeholder_or_a_list_of_constraints_is_no_gold(name, gold):
    result = offleash.grade([{"completion": str(gold), "answer": gold}], verifier=name)
    assert (result.correct, result.unknown) == (0, 1)


def test_placeholders_are_skipped_even_where_most_rows_have_one(model_folder, tmp_path):
    rows = [
        {"prompt": f"Task {place}", "answer": gold} for place, gold in enumerate(["proof"] * 3 + ["4", "9"])
    ]
    options = {
        "model": model_folder,
        "out": tmp_path / "run",
        "no_eval": True,
        "dry_run": True,
        "max_new_tokens": 6,
    }
    assert offleash.train("grpo", data=rows, **options).problems == {"training": 2}
    with pytest.raises(offleash.OffleashError, match="can match no answer"):
        offleash.train("grpo", data=rows[:3], verifier="math", **options)


@pytest.mark.parametrize(
    "piece", ["(A) ", "A. ", "is ", "**", "<<1=", "\\text{Answer}", "Q: Add 3 and 9.\n", "\n "]
)
def test_a_long_degenerate_reply_is_wrong_for_every_type_of_gold(maths, piece):
    cases = [(SUMS, piece * 20_000, None, "B", "Oslo", "5 km", "x + 1")]
    assert misgraded(cases, maths) == []
